# Sourced before llama.cpp is compiled. With GCC 12, its AMX kernels crash on the first forward pass.
if grep -qsw amx_int8 /proc/cpuinfo; then
    export CFLAGS="${CFLAGS:-} -mno-amx-int8" CXXFLAGS="${CXXFLAGS:-} -mno-amx-int8"
fi
