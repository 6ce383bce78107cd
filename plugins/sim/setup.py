from pathlib import Path

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

sources = sorted(Path("csrc").glob("*.cpp"))
# Objects that were built for one torch must never be reused for another.
build_folder = Path("build", f"torch-{torch.__version__}")
build_folder.mkdir(parents=True, exist_ok=True)
# Parsing torch's headers is most of the build, so compile all sources as one.
unity_source = build_folder / "unity.cpp"
unity_source.write_text("".join(f'#include "{source.resolve()}"\n' for source in sources))

setup(
    ext_modules=[
        CppExtension(
            "offload_sim._native",
            [str(unity_source)],
            define_macros=[("SIM_TORCH_VERSION", f'"{torch.__version__}"')],
            extra_compile_args=["-O1", "-g0", "-fvisibility=hidden"],
        )
    ],
    cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
    options={"build": {"build_base": str(build_folder)}},
)
