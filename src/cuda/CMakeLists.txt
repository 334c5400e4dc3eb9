include(embed.cmake)
moefuse_embed_headers(${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp)

target_sources(moefuse PRIVATE
  ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.cpp
  arguments.cpp
  backend.cpp
  call.cpp
  compiler.cpp
  configs.cpp
  counters.cpp
  device.cpp
  disk_cache.cpp
  driver.cpp
  jit.cpp
  kernel.cpp
  memory.cpp
  nvrtc.cpp
  peers.cpp
  pieces.cpp
  pipeline.cpp
  programs.cpp
  route.cpp
  scratch.cpp
  shared_library.cpp
  stream.cpp
  support.cpp
  workspace.cpp
)
target_link_libraries(moefuse PRIVATE ${CMAKE_DL_LIBS})
