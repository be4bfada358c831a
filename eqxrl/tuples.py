"""Named tuples that can gain a field without breaking the code that unpacks them."""

import inspect
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax


class Extensible:
    """Mixed into a named tuple, this adds the fields that the subclass declares with a default.

    They are given by keyword, read as attributes, kept by `_replace` and `_make`, and mapped over
    as a pytree. Like the later fields of `os.stat_result`, they are not among the tuple's items,
    nor in `_asdict`, whose entries users pass to classes of their own.
    """

    _later_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        declared = [name for name in inspect.get_annotations(cls) if name in vars(cls)]
        cls._later_fields = (*cls._later_fields, *declared)
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def __new__(cls, *items: Any, **fields: Any) -> Self:
        later = {name: fields.pop(name) for name in cls._later_fields if name in fields}
        self = super().__new__(cls, *items, **fields)
        vars(self).update(
            later if len(later) == len(cls._later_fields) else self._defaults() | later
        )
        return self

    def _defaults(self) -> dict[str, Any]:
        """For later fields whose default follows from the items."""
        return {}

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Self:
        kept = cls._later_fields if isinstance(iterable, cls) else ()
        return cls(*iterable, **{name: getattr(iterable, name) for name in kept})

    def _replace(self, /, **changes: Any) -> Self:
        values = self._values()
        if unknown := changes.keys() - values.keys():
            raise ValueError(f"Got unexpected field names: {sorted(unknown)}")
        return self._unflatten(tuple(values), (values | changes).values())

    __replace__ = _replace

    def _values(self: Any) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self._fields, *self._later_fields)}

    def _flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        values = self._values()
        return list(values.values()), tuple(values)

    def _flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        values = self._values()
        return [(jax.tree_util.GetAttrKey(name), values[name]) for name in values], tuple(values)

    @classmethod
    def _unflatten(cls, names: tuple[str, ...], values: Any) -> Self:
        return Extensible.__new__(cls, **dict(zip(names, values, strict=True)))
