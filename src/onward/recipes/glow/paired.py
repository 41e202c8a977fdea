"""Two flows on aligned images, drawn together by a loss between their latents."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from onward import Loss, OnwardError
from onward.recipes.glow.flow import Encoded, flattened
from onward.recipes.glow.mode import Batch
from onward.recipes.glow.models import GlowModel
from onward.recipes.glow.pixels import bits_per_dimension
from onward.recipes.glow.single import Single


class Paired(Single):
    def defaults(self) -> Mapping[str, Any]:
        models = {name: {"best": f"loss_{name}"} if self._validates else {} for name in "ab"}
        return {**super().defaults(), "models": models}

    def model(self) -> nn.Module:
        first, second = self._facts.shapes
        if first != second:
            raise OnwardError("One side of task.train is grey and the other in colour. Set task.colour=true.")
        return nn.ModuleDict({name: GlowModel(first, 0, self._settings) for name in "ab"})

    def loss(self, model: Any, batch: Batch) -> Loss:
        settings, images = self._settings, dict(zip("ab", self._dequantised(batch), strict=True))
        encoded = {name: model[name](x) for name, x in images.items()}
        error = self._latent_error(model, encoded, images["b"])
        # An error that is only logged is free to overflow, and 0 times infinity would be NaN.
        tie = settings.latent_weight * error if settings.latent_weight else error.new_zeros(len(error))
        terms, log = {}, {"latent_error": error}
        for name, x in images.items():
            bits = bits_per_dimension(encoded[name].nats, x, settings.bits)
            terms[name] = settings.bits_weight * bits.sum()
            log |= {f"bits_{name}": bits, f"loss_{name}": settings.bits_weight * bits + tie}
        return Loss(
            terms | {"latent": tie.sum()}, {name: values.detach().mean() for name, values in log.items()}
        )

    def sample(self, model: Any) -> dict[str, Tensor]:
        samples = {
            f"{name}-{key}": grid for name in "ab" for key, grid in Single.sample(self, model[name]).items()
        }
        batch = self._examples_to_show(model)
        pixels, images = batch["images"], self._dequantised(batch, has_noise=False)
        for start, end in ((0, 1), (1, 0)):
            made = _translated(model, "ab"[start], images[start])
            samples[f"{'ab'[start]}-to-{'ab'[end]}"] = self._side_by_side(pixels[start], made, pixels[end])
        return samples

    def predict(self, model: Any, batch: Batch) -> dict[str, Tensor | Sequence[Any]]:
        if self._settings.chosen_action != "translate":
            return super().predict(model[self._settings.side], batch)
        return self._as_images(
            _translated(model, self._settings.side, *self._dequantised(batch, has_noise=False)), batch
        )

    def _latent_error(self, model: Any, encoded: Mapping[str, Encoded], b: Tensor) -> Tensor:
        kind = self._settings.latent_loss
        if kind in ("top", "all"):
            ours, theirs = (
                flattened(each.standardised[-1 if kind == "top" else 0 :]) for each in encoded.values()
            )
            return (ours - theirs).square().mean(1)
        difference: Tensor = (model["b"].decode(encoded["a"].standardised) - b).flatten(1)
        return (difference.abs() if kind == "l1" else difference.square()).mean(1)


def _translated(model: Any, side: str, x: Tensor) -> Tensor:
    made: Tensor = model["b" if side == "a" else "a"].decode(model[side](x).standardised)
    return made
