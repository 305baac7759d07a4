"""SGLang's compiled kernels, for the operations that they share with this interface."""
