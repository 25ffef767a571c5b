"""Adds the models of an `[interpolation]` table to a cell."""

from pathlib import Path

from harness import MODEL, HarnessError, Model, RunComponents

lazy from .external import ExternalModel
lazy from .mixture import Interpolation

MIXTURE_ROLE = "interpolation"


def _name_role(path: Path, used_roles: list[str]) -> str:
    name = path.parent.name if path.name == "model.bin" else path.name
    names = [name, *(f"{name} {number}" for number in range(2, len(used_roles) + 2))]
    return next(item for item in names if item not in used_roles)


def add_interpolation(components: RunComponents) -> None:
    """The roles are MIXTURE_ROLE, which is first, the other kind of weights, and each file."""
    if not (options := components.config.get(MIXTURE_ROLE)):
        return
    if not options.get("models"):
        raise HarnessError("interpolation.models must list saved models or ARPA files")
    components.registry.load(MODEL, MIXTURE_ROLE)  # so that its source identifies the cell
    is_gated = options["weights"] == "gated"
    other_role = f"{'constant' if is_gated else 'gated'}_{MIXTURE_ROLE}"
    members: dict[str, Model] = {}
    if "gate" in components.models:
        members["gate"] = components.models["gate"]
    for path in map(Path, options["models"]):
        role = _name_role(path, [MIXTURE_ROLE, other_role, "gate", *components.models, *members])
        members[role] = ExternalModel(components, path)
    mixtures = {
        MIXTURE_ROLE: Interpolation(components, members, is_gated),
        other_role: Interpolation(components, members, not is_gated),
    }
    components.model_names |= {role: role for role in [*members, *mixtures] if role != "gate"}
    components.models = mixtures | members | components.models
