#!/usr/bin/env bash
# Builds PufferLib 3.0 and its C CartPole, for the CPU, in the virtual environment $1.
# Its own installer would fetch and build every other environment too.
set -euo pipefail
cd "$1"
python=$PWD/bin/python
site=$("$python" -c 'import site; print(site.getsitepackages()[0])')

# With NO_OCEAN, its setup.py reads this name without defining it.
export NO_OCEAN=1
echo 'import builtins; builtins.c_extension_paths = []' > "$site/pufferlib-setup.pth"
NO_TRAIN=1 "$python" -m pip download --quiet --no-deps --no-build-isolation pufferlib==3.0.0
tar -xzf pufferlib-3.0.0.tar.gz
cd pufferlib-3.0.0
echo "$PWD" > "$site/pufferlib.pth"

sed -i 's/shutil.which("nvcc")/False/' setup.py
"$python" setup.py --quiet build_torch --inplace

numpy=$("$python" -c 'import numpy; print(numpy.get_include())')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
raylib=raylib-5.5_linux_amd64 env=pufferlib/ocean/cartpole
cc -O2 -flto -fPIC -shared -I"$numpy" -I"$headers" -I$raylib/include \
    $env/binding.c $raylib/lib/libraylib.a -lm -o $env/binding.so
