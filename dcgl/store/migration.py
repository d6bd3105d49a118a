"""Rewrites a document of format 1 as one of format 2. Format 1 named Python classes and their attributes.

This reads and writes JSON alone, and is as fixed as the two formats are.
"""

import hashlib
import json
from typing import Any

from dcgl.store.archive import Arrays, Json, UnreadableError
from dcgl.store.objects import scalar

_CLASSES = {
    "Saved": "fit model=origin table variants=learned",
    "Origin": "model_digest nodes structure options",
    "Variant": "variant options fits_latents arrows synthetic",
    "Options": "options seed folds conditioner width depth heads",
    "Learned": "estimates members factors=own params latent_fits=districts further",
    "Members": "members folds rounds",
    "Remembered": "table digest outline density_of=drawn",
    "Outline": "outline rows effective_rows=units domains columns experiments exact_functions=formulas",
    "Domain": "domain kind levels closed nominal point_mass=spike",
    "Column": "column support=spread grid missing",
    "Spread": "support levels range=ends",
    "Const": "constant value",
    "Var": "variable name",
    "Op": "operation name arguments=args",
    "FactorKey": "factor_key target given=predictors regime rough",
    "Regime": "regime set=held not_set=free",
    "Factor": "factor family=candidate predictors=heads levels residual_quantiles quality shape_model=shaper",
    "Candidate": "family name=base empirical rounded_from=least point_mass=spike winsor_limits=fence "
    "mean_limits=borrows mean_matched=matched parts settings",
    "Quality": "quality heldout_loglik misfit",
    "Shaper": "shape_model encodings layers coefficients=last slopes standardisation=framing",
    "Framing": "standardisation around_centre=anchored loc scale centre_loc=origin centre_scale=reach knots",
    "Head": "predictor learner=conditioner encodings link=output coefficients terms=addends cell_effects=table "
    "empty_cells=unseen residuals=noise",
    "Encoding": "encoding levels nominal centre scale transform=ranks",
    "Output": "link loss centre scale low high",
    "Squared": "squared_loss",
    "Count": "poisson_loss",
    "Relative": "gamma_loss",
    "Class": "multinomial_loss",
    "Binary": "binomial_loss",
    "Noise": "residuals variance deviance",
    "Addend": "basis_term basis coefficients fold",
    "Splines": "splines features atoms=shapes products=terms",
    "Indices": "ridge_functions arms features=read directions limits coefficients=heights",
    "Network": "network layers arms",
    "Arms": "arms first_feature=first levels",
    "Slope": "slope_key cause effect instruments covariates",
    "SlopeEstimate": "slope values=members first_stage_f=strength instruments grid=candidates "
    "anderson_rubin=statistics claim",
    "DistrictFit": "latent_fit nodes heldout_loglik factorised_loglik falls_short converged determined",
}
"""For each class of format 1, its tag and then its fields, as `field=attribute` where the two differ."""


class _Old:
    """An object of format 1: the name of its class or `tensor`, and its attributes."""

    def __init__(self, kind: str, state: dict[str, Any]) -> None:
        self.kind, self.state = kind, state


def migrated(document: Json, arrays: Arrays, checksum: str) -> tuple[Json, Arrays]:
    """The document and arrays of format 2, once those of format 1 have matched their checksum."""
    digest = hashlib.sha256(json.dumps(document).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    if digest.hexdigest() != checksum:
        raise UnreadableError("is damaged: its checksum does not match")
    migration = _Migration(arrays)
    for description in document["objects"]:
        migration.read(description)
    root = migration.written(migration.parsed(document["root"]))
    return {"version": document["version"], "root": root, "objects": migration.objects}, migration.arrays


class _Migration:
    def __init__(self, arrays: Arrays) -> None:
        self.objects: list[Json] = []
        self.arrays: Arrays = {}
        self._old_objects: list[Any] = []
        self._old_arrays = arrays
        self._indices: dict[_Old, int] = {}

    def read(self, description: Json) -> None:
        """Takes in the next object of format 1. Torch's containers become plain ones."""
        if "class" in description:
            state = {name: self.parsed(tree) for name, tree in description["state"].items()}
            for registry in ("_parameters", "_buffers", "_modules"):
                state |= state.pop(registry, {})
            old = _Old(description["class"].partition(":")[2], state)
            _rearrange(old)
        elif "tensor" in description:
            old = _Old("tensor", description | {"cells": self._old_arrays[description["tensor"]]})
        else:
            old = self.parsed(description.get("items"))
        self._old_objects.append(old)

    def parsed(self, tree: Json) -> Any:
        """A value of format 1, as plain values, tuples, dicts and `_Old` objects."""
        match tree:
            case {"object": index}:
                return self._old_objects[index]
            case {"keys": keys, "values": values}:
                return dict(zip(self.parsed(keys), self.parsed(values), strict=True))
            case dict():
                (items,) = tree.values()
                return self.parsed(items)
            case list():
                return tuple(map(self.parsed, tree))
        return tree

    def written(self, value: Any) -> Json:
        """A parsed value in format 2."""
        if isinstance(value, dict):
            return {"map": [*map(self.written, value.items())]}
        if isinstance(value, tuple):
            return [*map(self.written, value)]
        if not isinstance(value, _Old):
            return scalar(value)
        if value not in self._indices:
            self.objects.append(self._described(value))
            self._indices[value] = len(self.objects) - 1
        return {"ref": self._indices[value]}

    def _described(self, old: _Old) -> Json:
        if old.kind == "tensor":
            name = str(len(self.arrays))
            self.arrays[name] = old.state["cells"]
            return {"type": "array", "name": name} | {key: old.state[key] for key in ("dtype", "shape", "strides")}
        if old.kind not in _CLASSES:
            raise UnreadableError(f"is damaged: format 1 has no {old.kind}")
        tag, *names = _CLASSES[old.kind].split()
        return {"type": tag} | {name.split("=")[0]: self.written(old.state[name.split("=")[-1]]) for name in names}


def _rearrange(old: _Old) -> None:
    """Makes the attributes that format 2 has in another form.

    The factors that were corrected for a query are dropped, as are those of periods. With the data both are made again.
    """
    state = old.state
    match old.kind:
        case "Head" | "Addend":
            state["coefficients"] = _transposed(state["coefficients"])
        case "Factor":
            state["residual_quantiles"] = state["knots"] and (state["knots"], state["heights"])
        case "Outline":
            state["formulas"] = {name: node.state["formula"] for name, node in state["formulas"].items()}
        case "Learned":
            further = {key: factor for group in reversed(state["extra"].values()) for key, factor in group.items()}
            further |= {("missingness", key): predictor for key, predictor in state["recordings"].items()}
            state["further"] = further | state["slopes"]
        case "Saved":
            members = state["table"].state["members"] if state["table"] else {}
            written = (node.state for node in state["nodes"] if node.state["conditioner"] is None)
            logliks = {("heldout_loglik", node["name"]): node["heldout_loglik"] for node in written}
            for variant, learned in state["learned"].items():
                learned.state["members"] = members.get(variant.state["options"].state["folds"])
                learned.state["further"] |= logliks


def _transposed(tensor: _Old) -> _Old:
    """[members, columns, outputs] as [members, outputs, columns]."""
    swapped = {key: [tensor.state[key][axis] for axis in (0, 2, 1)] for key in ("shape", "strides")}
    return _Old("tensor", tensor.state | swapped | {"cells": tensor.state["cells"].swapaxes(1, 2)})
