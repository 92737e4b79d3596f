"""The stack of attribute replacements."""

from steptime._patching.patches import Patches


def test_patches_undo_own_inherited_and_slot_attributes():
    class Base:
        __slots__ = ("slot",)
        static = staticmethod(len)

    class Derived(Base):
        pass

    instance = Base()
    instance.slot = 1
    with Patches() as patches:
        for owner, name in ((Base, "static"), (Derived, "static"), (instance, "slot")):
            patches.set(owner, name, 2)
            assert getattr(owner, name) == 2
    assert isinstance(vars(Base)["static"], staticmethod) and "static" not in vars(Derived)
    assert instance.slot == 1
