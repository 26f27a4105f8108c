"""What importing the package does."""

import subprocess
import sys

import pytest

import ferrax as fx


def test_every_public_name_loads():
    assert all(getattr(fx, name) is not None for name in fx.__all__)
    assert not hasattr(fx, "no_such_name")


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_the_package_and_its_help_do_not_import_jax():
    run(
        "import contextlib, runpy, sys, ferrax; sys.argv[1:] = ['--help']\n"
        "with contextlib.suppress(SystemExit): runpy.run_module('ferrax', run_name='__main__')\n"
        "assert 'ferrax.cli' in sys.modules and not {'jax', 'numpy'} & sys.modules.keys()"
    )


@pytest.mark.slow
def test_importing_changes_no_setting_touches_no_device_and_loads_no_extra():
    run(
        "import sys, jax, optax, flax.nnx; before = dict(jax.config.values); from ferrax import *\n"
        "assert dict(jax.config.values) == before\n"
        "heavy = {'orbax.checkpoint', 'matplotlib', 'huggingface_hub', 'torch'}\n"
        "assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()\n"
        "jax.config.update('jax_num_cpu_devices', 3)  # raises once a device has been touched"
    )
