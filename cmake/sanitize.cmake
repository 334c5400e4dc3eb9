# Instrumented code is slow to optimise. So only the arithmetic is optimised, and only for this
# machine's instruction set.
add_compile_options(-O0 -gline-tables-only -march=native -Wno-pass-failed
  -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all
  -fsanitize-coverage-allowlist=${PROJECT_SOURCE_DIR}/tests/fuzz/instrumented.txt)
add_compile_definitions(HWY_COMPILE_ONLY_STATIC)
add_link_options(-fsanitize=address,undefined)

file(GLOB_RECURSE arithmetic src/cpu/*.cpp src/reference/*.cpp src/presets/random.cpp)
set_source_files_properties(${arithmetic} PROPERTIES COMPILE_OPTIONS -O1)
# With every access checked, its unrolled tiles take minutes to optimise.
set_source_files_properties(src/cpu/int8.cpp PROPERTIES COMPILE_OPTIONS -O0)
