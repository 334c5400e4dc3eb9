moefuse_add_tests(checkpoint_tests bad_files_test.cpp config_test.cpp layouts_test.cpp
                  ../presets/presets_test.cpp small_model.cpp)
