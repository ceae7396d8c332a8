"""A block is one part of a layer. Its kind says which tensors it has and how ranks divide it."""

from typing import Any, ClassVar, TypeVar

from msgspec.structs import asdict, replace

from model_formats.spec.base import Residual, Strict, Tensors
from model_formats.spec.weight_formats import Matrix

B = TypeVar("B", bound="Block")


class Block(Strict, frozen=True, tag_field="kind"):
    # Its tensors are `layers.<i>.<name>.*`, and those of its norms `layers.<i>.<name>_norm.*`.
    name: ClassVar[str]

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {name: value for name, value in asdict(self).items() if isinstance(value, Matrix)}

    def with_matrices(self: B, *names: str, **changes: Any) -> B:
        """Change the matrices of these names, or else all."""
        matrices = self.matrices
        return replace(self, **{name: replace(matrices[name], **changes) for name in names or matrices})

    def tensors(self, residual: Residual) -> Tensors:
        """In the order of their use."""
        raise TypeError(f"{type(self).__name__} does not list its tensors")

    def shard(self: B, ranks: int) -> B:
        """With the sizes of one rank's part."""
        return self

    def sharding_complaints(self, ranks: int) -> list[str]:
        return []

    def size_complaints(self) -> list[str]:
        """Sizes that nothing may be made by, nor divided by."""
        return []

    def complaints(self) -> list[str]:
        """Numbers that contradict each other. The sizes are known to be in range."""
        return []
