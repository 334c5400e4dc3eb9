add_library(moefuse_test_graphs STATIC builder.cpp chains.cpp)
target_link_libraries(moefuse_test_graphs PUBLIC moefuse_test_support)

moefuse_add_tests(graph_tests buffers_test.cpp grammar_test.cpp legality_test.cpp)
target_link_libraries(graph_tests PRIVATE moefuse_test_graphs)

set(plugin ${PROJECT_SOURCE_DIR}/integrations/llama.cpp)
moefuse_add_tests(recorded_tests recorded_test.cpp ${plugin}/recording.cpp)
target_compile_definitions(recorded_tests PRIVATE MOEFUSE_TESTS="${PROJECT_SOURCE_DIR}/tests")
target_include_directories(recorded_tests PRIVATE ${plugin})
target_link_libraries(recorded_tests PRIVATE nlohmann_json::nlohmann_json)

# The benchmark plans the same chains.
add_executable(planner_bench ${PROJECT_SOURCE_DIR}/bench/graph/planner.cpp)
target_link_libraries(planner_bench PRIVATE moefuse_test_graphs)
