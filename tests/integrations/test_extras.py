from ..helpers import python

PACKAGES = {
    "gymnasium": "gymnasium",
    "jax": "jax",
    "pettingzoo": "pettingzoo",
    "ray": "ray",
    "sb3": "stable_baselines3",
    "torch": "torch",
    "torchrl": "torchrl",
}


def test_a_missing_package_names_its_extra():
    code = f"""
        import importlib, sys
        sys.modules.update(dict.fromkeys({list(PACKAGES.values())}))
        for extra in {list(PACKAGES)}:
            try:
                importlib.import_module(f"mmreplay.integrations.{{extra}}")
            except ModuleNotFoundError as error:
                print(error)
    """
    for (extra, package), message in zip(PACKAGES.items(), python(code).splitlines(), strict=True):
        assert f"the package {package}," in message and f"mmreplay[{extra}]" in message
