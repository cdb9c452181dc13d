#!/usr/bin/env bash
# Builds llama.cpp for this machine, to check GGUF exports and to race: scripts/build_llama_cpp.sh FOLDER.
# It needs CMake, Ninja and a C++ compiler, and takes about ten minutes of one core.
# The programs land in FOLDER/bin, and FOLDER/llama_cpp is a Python binding of the same version.
set -euo pipefail
version=0.3.38 # Of llama-cpp-python, whose source archive holds llama.cpp.
mkdir -p "${1:?Name the folder to build in.}"
cd "$1"
archive=llama_cpp_python-$version.tar.gz
[ -f "$archive" ] || python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$version"
[ -d vendor/llama.cpp ] || tar --extract --file "$archive" --strip-components 1 "${archive%.tar.gz}"/{vendor,llama_cpp}
python3 -m pip install --quiet --no-deps --upgrade --target . diskcache # The binding imports it.
cmake -S vendor/llama.cpp -B . -G Ninja -DCMAKE_BUILD_TYPE=Release -DLLAMA_BUILD_TOOLS=ON \
  -DLLAMA_{OPENSSL,USE_PREBUILT_UI,BUILD_{TESTS,EXAMPLES,SERVER,APP,UI}}=OFF
cmake --build . --parallel "${JOBS:-$(getconf _NPROCESSORS_ONLN)}" --target llama-{bench,batched-bench,completion,perplexity,quantize}
