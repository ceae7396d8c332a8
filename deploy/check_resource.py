"""Checks the custom resource on standard input against its definition: `check_resource.py CRD_FILE`."""

import sys
from pathlib import Path
from typing import Any

import jsonschema
import yaml


def closed(schema: Any) -> Any:
    """Kubernetes drops the fields that a definition lacks. Here they are errors."""
    if not isinstance(schema, dict):
        return schema
    more = {"additionalProperties": False} if "properties" in schema else {}
    return more | {key: closed(value) for key, value in schema.items()}


definition, resource = yaml.safe_load(Path(sys.argv[1]).read_text())["spec"], yaml.safe_load(sys.stdin)
schemas = {
    (f"{definition['group']}/{version['name']}", definition["names"]["kind"]): version["schema"]["openAPIV3Schema"]
    for version in definition["versions"]
}
jsonschema.validate(resource, closed(schemas[resource["apiVersion"], resource["kind"]]))
print(f"{resource['kind']} {resource['metadata']['name']} fits its definition")
