# For a toolchain that the system's libraries do not suit: every dependency is built from source.
set(FETCHCONTENT_TRY_FIND_PACKAGE_MODE NEVER)

# What tools/debian-sources.sh has unpacked is not fetched.
get_filename_component(unpacked ${CMAKE_CURRENT_LIST_DIR}/../build-sources ABSOLUTE)
if(EXISTS ${unpacked}/highway)
  set(FETCHCONTENT_SOURCE_DIR_FMT ${unpacked}/fmtlib CACHE PATH "")
  set(FETCHCONTENT_SOURCE_DIR_HWY ${unpacked}/highway CACHE PATH "")
  set(FETCHCONTENT_SOURCE_DIR_NLOHMANN_JSON ${unpacked}/nlohmann-json3 CACHE PATH "")
  set(FETCHCONTENT_SOURCE_DIR_CLI11 ${unpacked}/cli11 CACHE PATH "")
endif()
