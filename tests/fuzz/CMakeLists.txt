# Every build compiles the fuzzer, so that it is linted. Only the sanitised one can run it.
add_library(checkpoint_fuzzer_entry OBJECT checkpoint_fuzzer.cpp)
target_link_libraries(checkpoint_fuzzer_entry PUBLIC moefuse moefuse_internal)
if(NOT MOEFUSE_SANITIZE)
  return()
endif()

add_executable(checkpoint_fuzzer)
target_link_libraries(checkpoint_fuzzer PRIVATE checkpoint_fuzzer_entry -fsanitize=fuzzer)
# Without a corpus folder it keeps nothing, so each run starts from the seeds alone.
file(GLOB seeds CONFIGURE_DEPENDS seeds/*)
list(JOIN seeds "," seeds)
set(fuzz checkpoint_fuzzer -seed=1 -timeout=60 -seed_inputs=${seeds})
add_test(NAME Fuzz.Briefly COMMAND ${fuzz} -runs=1000)
add_test(NAME Fuzz.Checkpoint COMMAND ${fuzz} -runs=2000)
