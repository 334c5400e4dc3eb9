# Leaves a package in <build>/python/moefuse that can be imported there or copied anywhere.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --includedir
  OUTPUT_VARIABLE tvm_ffi_includes OUTPUT_STRIP_TRAILING_WHITESPACE
  RESULT_VARIABLE tvm_ffi_missing ERROR_QUIET)
if(tvm_ffi_missing)
  message(FATAL_ERROR "The Python package needs: ${Python_EXECUTABLE} -m pip install apache-tvm-ffi")
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/moefuse)
if(APPLE)
  set(origin @loader_path)
else()
  set(origin $ORIGIN)
endif()

# It links to neither Python nor tvm-ffi, whose symbols are global once tvm_ffi is imported.
file(GLOB_RECURSE native_sources CONFIGURE_DEPENDS native/*.cpp)
add_library(moefuse_python MODULE ${native_sources})
target_include_directories(moefuse_python PRIVATE native)
target_include_directories(moefuse_python SYSTEM PRIVATE ${tvm_ffi_includes})
target_link_libraries(moefuse_python PRIVATE moefuse moefuse_internal nlohmann_json::nlohmann_json)
target_link_options(moefuse_python PRIVATE
  "$<$<PLATFORM_ID:Linux>:LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/native/exported.map>"
  "$<$<PLATFORM_ID:Darwin>:LINKER:-undefined,dynamic_lookup>")
set_target_properties(moefuse_python PROPERTIES
  PREFIX "" CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${package}/lib BUILD_RPATH ${origin})

add_custom_target(moefuse_package ALL
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/moefuse -DPACKAGE=${package}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/assemble.cmake
  COMMENT "Assembling the Python package")
add_dependencies(moefuse_package moefuse_cli moefuse_python)

# PyTorch and the engines find moefuse by entry points, which a wheel gets from pyproject.toml.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/pyproject.toml)
file(READ ${PROJECT_SOURCE_DIR}/pyproject.toml pyproject)
string(REGEX MATCHALL "\\[project.entry-points[^\n]*\n[^\n]*\n" entry_points "${pyproject}")
string(REGEX REPLACE "project.entry-points.|[\";]" "" entry_points "${entry_points}")
set(metadata ${package}-${PROJECT_VERSION}.dist-info)
file(GLOB of_any_version ${package}-*.dist-info)
file(REMOVE_RECURSE ${metadata} ${of_any_version})
file(WRITE ${metadata}/METADATA "Name: moefuse\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "${entry_points}")

function(bundle file)
  add_custom_command(TARGET moefuse_package POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy_if_different ${file} ${package}/lib)
endfunction()

# The build path of an installed target is padded with an empty entry, which means the working
# directory, so the command gets its final path at once.
set_target_properties(moefuse_cli PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH ${origin} INSTALL_RPATH_USE_LINK_PATH ON)
bundle($<TARGET_FILE:moefuse_cli>)

# A distribution's shared libraries travel with the package, since another machine may lack them.
foreach(dependency fmt::fmt hwy::hwy)
  get_target_property(type ${dependency} TYPE)
  if(type STREQUAL "SHARED_LIBRARY")
    bundle($<TARGET_SONAME_FILE:${dependency}>)
    list(APPEND bundled $<TARGET_SONAME_FILE_NAME:${dependency}>)
  endif()
endforeach()

install(DIRECTORY ${package} DESTINATION . USE_SOURCE_PERMISSIONS
  COMPONENT python EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)

if(SKBUILD AND bundled AND NOT APPLE)
  find_program(PATCHELF patchelf REQUIRED)
  install(CODE "
    set(LIBRARIES ${bundled})
    set(PATCHELF [[${PATCHELF}]])
    set(FOLDER \"\${CMAKE_INSTALL_PREFIX}/moefuse/lib\")
    include([[${CMAKE_CURRENT_SOURCE_DIR}/private-copies.cmake]])"
    COMPONENT python EXCLUDE_FROM_ALL)
endif()

# The licences of what was built from source, and so is part of the binaries.
foreach(dependency fmt hwy nlohmann_json cli11)
  if(SKBUILD AND ${dependency}_SOURCE_DIR)
    file(GLOB licence LIST_DIRECTORIES OFF ${${dependency}_SOURCE_DIR}/LICENSE*)
    install(FILES ${licence} DESTINATION ${SKBUILD_METADATA_DIR}/licenses/${dependency}
      COMPONENT python EXCLUDE_FROM_ALL)
  endif()
endforeach()
