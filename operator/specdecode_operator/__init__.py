"""The operator behind `SpecDecodeDeployment`."""
