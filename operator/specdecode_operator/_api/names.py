"""The names by which the resource and its children are found."""

GROUP = "specdecode.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "SpecDecodeDeployment"
PLURAL = "specdecodedeployments"

OWNER_LABEL = f"{GROUP}/deployment"
"""On every child and pod: the resource's name."""
TARGET_ANNOTATION = f"{GROUP}/target-revision"
"""On a pod: which target model it runs, and so which ConfigMap it mounts."""
TEMPLATE_ANNOTATION = f"{GROUP}/template-revision"
"""On a pod: a digest of the template that it was made from."""

CONTAINER = "runtime"
PUBLIC_PORT = 8000
ADMIN_PORT = 8001
