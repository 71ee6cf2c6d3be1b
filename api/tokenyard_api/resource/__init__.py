"""The InferenceDeployment. One model gives the CRD's schema, local validation and the reference page."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError

from tokenyard_api.resource.schema import Model, Rule
from tokenyard_api.resource.spec import Spec

GROUP = "tokenyard.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceDeployment"
PLURAL = "inferencedeployments"


class InvalidResource(Exception):
    def __init__(self, problems: list[str]) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 1
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class InferenceDeployment(Model):
    """A language model served by vLLM, behind an OpenAI-compatible Service of the same name on port 8000."""

    api_version: Literal["tokenyard.dev/v1alpha1"]
    kind: Literal["InferenceDeployment"]
    metadata: Metadata
    spec: Spec
    status: dict[str, Any] = Field({}, repr=False)

    rules = (
        Rule.matching(
            "metadata.name",
            "^[a-z]([-a-z0-9]{0,48}[a-z0-9])?$",
            "metadata.name names a Service: use at most 50 lower-case letters, digits and '-' (no dots), "
            "starting with a letter and not ending with '-'",
        ),
        Rule.matching(
            "metadata.name",
            "-(workers|prefill|encode)$",
            "metadata.name must not end in -workers, -prefill or -encode, which name the Services of pools",
            wanted=False,
        ),
    )

    @classmethod
    def parse(cls, document: object) -> Self:
        """Refuses what the API server would, naming each field but never repeating its value."""
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            problems = [_describe(problem["loc"], problem["msg"]) for problem in error.errors()]
            raise InvalidResource(problems) from None


def _describe(location: tuple[int | str, ...], message: str) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)
    message = message.removeprefix("Value error, ")
    return f"{path[1:]}: {message}" if path else message
