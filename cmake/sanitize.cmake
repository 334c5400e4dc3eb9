# Instrumented code is slow to optimise. So only the arithmetic is optimised, and only for this
# machine's instruction set.
add_compile_options(-O0 -gline-tables-only -march=native -Wno-pass-failed
  -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all
  -fsanitize-coverage-allowlist=${PROJECT_SOURCE_DIR}/tests/fuzz/instrumented.txt)
add_compile_definitions(HWY_COMPILE_ONLY_STATIC)
add_link_options(-fsanitize=address,undefined)

# Not int8.cpp: with every access checked, its unrolled tiles take minutes to optimise.
set(joined ${PROJECT_BINARY_DIR}/CMakeFiles/moefuse.dir/Unity/unity)
set_source_files_properties(${joined}_cpu_cxx.cxx ${joined}_reference_cxx.cxx
  ${joined}_presets_cxx.cxx src/cpu/gemm.cpp PROPERTIES COMPILE_OPTIONS -O1)
