"""A Transformer encoder over a spectrogram's frames, under a head that rebuilds it or one that classifies."""

from torch import Tensor, nn

from onward.recipes.common.layers import Dropout, EncoderLayer, Sizes, linear, sinusoids
from onward.recipes.spectrogram.settings import Design


class Backbone(nn.Module):
    """A Transformer encoder over a spectrogram's frames."""

    def __init__(self, design: Design, dropout: float) -> None:
        super().__init__()
        sizes = Sizes(design.width, design.heads, design.feed_forward, dropout)
        self.embed, self.norm, self.dropout = (
            linear(design.bins, design.width),
            nn.LayerNorm(design.width),
            Dropout(dropout),
        )
        self.layers = nn.ModuleList(EncoderLayer(sizes, nn.GELU()) for _ in range(design.layers))

    def forward(self, spectrograms: Tensor) -> Tensor:
        frames = self.embed(spectrograms)
        x: Tensor = self.dropout(self.norm(frames + sinusoids(0, frames.shape[1], frames)))
        for layer in self.layers:
            x = layer(x)
        return x


class Reconstructor(nn.Module):
    """The backbone under a head that rebuilds the spectrogram."""

    def __init__(self, design: Design, dropout: float) -> None:
        super().__init__()
        self.backbone, width = Backbone(design, dropout), design.width
        self.head = nn.Sequential(
            linear(width, width), nn.GELU(), nn.LayerNorm(width), linear(width, design.bins)
        )

    def forward(self, spectrograms: Tensor) -> Tensor:
        rebuilt: Tensor = self.head(self.backbone(spectrograms))
        return rebuilt.float()


class Classifier(nn.Module):
    """The backbone under a linear head that classifies the window."""

    def __init__(self, design: Design, dropout: float, classes: int, pool: int | None) -> None:
        super().__init__()
        self.backbone, self._pool = Backbone(design, dropout), pool
        self.classifier = linear(design.width, classes if classes > 2 else 1)

    def forward(self, spectrograms: Tensor) -> tuple[Tensor, Tensor]:
        """A logit for each class, and the embedding. Of two classes, the first's logit is always 0."""
        embedding = pooled(self.backbone(spectrograms), self._pool)
        logits = self.classifier(embedding).float()
        return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits, embedding


def pooled(outputs: Tensor, frames: int | None) -> Tensor:
    """The mean over so many central frames, or over all."""
    start = max(0, outputs.shape[1] // 2 - frames // 2) if frames else 0
    return outputs[:, start:][:, :frames].float().mean(1)
