"""The operator's `render`, from files to YAML."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from tokenyard_api.resource import InferenceDeployment
from tokenyard_cli import documents, validation
from tokenyard_cli.documents import Document
from tokenyard_cli.errors import Failure
from tokenyard_operator.render import render, template_warnings
from tokenyard_operator.render.merge import TemplateRefused
from tokenyard_operator.render.names import Json
from tokenyard_operator.settings import Settings


def read_settings(values: Path | None) -> Settings:
    match documents.read(values) if values else []:
        case []:
            return Settings()
        case [document] if isinstance(document.value, dict):
            # These are for Helm alone.
            read = {
                name: value
                for name, value in document.value.items()
                if name not in ("enabled", "global", "installCrd", "operator")
            }
            return validation.check(replace(document, value=read), Settings)
    raise Failure(f"{values}: the chart's values are one mapping")


def objects(document: Document, resource: InferenceDeployment, settings: Settings) -> list[Json]:
    try:
        return render(resource, settings)
    except TemplateRefused as refusal:
        raise Failure(f"{document.locate(('spec',))}: {refusal}") from None


def warnings(document: Document, resource: InferenceDeployment, settings: Settings) -> list[str]:
    try:
        objects(document, resource, settings)
    except Failure as refusal:
        return [f"{refusal} (the API server accepts this, and the operator then reports it)"]
    return [
        f"{document.locate(('spec', *warning.split()[0].split('.')))}: {warning}"
        for warning in template_warnings(resource, settings)
    ]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# Strings that kubectl would read as something else get quotes, as do those that PyYAML would.
for _kind, _form in documents.PLAIN_SCALARS.items():
    _Dumper.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(rf"({_form})\Z"), None)


def to_yaml(rendered: list[Json]) -> str:
    return yaml.dump_all(
        rendered, Dumper=_Dumper, sort_keys=False, explicit_start=True, width=2**16, allow_unicode=True
    )
