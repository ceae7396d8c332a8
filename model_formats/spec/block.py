"""A block is one part of a layer. Its kind says which tensors it has and how ranks divide it."""

from typing import Any, ClassVar, TypeVar

from msgspec.structs import asdict, replace

from model_formats.spec.base import Residual, Strict, Tensors
from model_formats.spec.weight_formats import Matrix

B = TypeVar("B", bound="Block")


class Block(Strict, frozen=True, tag_field="kind"):
    # Its tensors are `layers.<i>.<name>.*`, and those of its norms `layers.<i>.<name>_norm.*`.
    name: ClassVar[str]
    # No norm comes before it.
    reads_residual: ClassVar[bool] = False

    @property
    def matrices(self) -> dict[str, Matrix]:
        """Those of a block inside this one too, as `<its field>.<name>`."""
        found = {}
        for name, value in asdict(self).items():
            if isinstance(value, Matrix):
                found[name] = value
            elif isinstance(value, Block):
                found |= {f"{name}.{inner}": matrix for inner, matrix in value.matrices.items()}
        return found

    def with_matrices(self: B, *names: str, **changes: Any) -> B:
        """Change the matrices of these names, or else all."""
        block = self
        for name in names or self.matrices:
            field, _, inner = name.partition(".")
            old = getattr(block, field)
            block = replace(block, **{field: old.with_matrices(inner, **changes) if inner else replace(old, **changes)})
        return block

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
