"""Reads what follows a config's name, as in `volumes:unet,masks`: a network, and conditions."""

from collections.abc import Mapping

from kauldron import konfig

with konfig.imports(lazy=True):
    from diffuse import conditions


def network_and_conditions(
    argument: str, networks: Mapping[str, konfig.ConfigDict], dropout: object
) -> dict[str, object]:
    """Returns those fields of a `Generation`. The first network is the default.

    The data's vectors are always a condition, if it has any.
    """
    known = {
        "paired": conditions.PairedImage,
        "masks": conditions.ClassMap,
        "text": conditions.Text,
    }
    names = [name.strip() for name in argument.split(",") if name.strip()]
    chosen = [name for name in names if name in networks]
    if len(chosen) > 1 or not set(names) <= {*networks, *known}:
        raise ValueError(
            f"Give at most one network of {', '.join(networks)}, and any conditions of "
            f"{', '.join(known)}, with commas between."
        )
    added = (known[name](dropout=dropout) for name in names if name in known)  # type: ignore
    vector = conditions.Vector(optional=True, dropout=dropout)  # type: ignore[arg-type]
    return {"network": networks[[*chosen, *networks][0]], "conditions": (*added, vector)}
