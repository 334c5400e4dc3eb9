target_sources(moefuse PRIVATE
  activation.cpp
  boundaries.cpp
  command_buffers.cpp
  experts.cpp
  explain.cpp
  legality.cpp
  match.cpp
  op_names.cpp
  operations.cpp
  planner.cpp
  reduce.cpp
  routing.cpp
  shapes.cpp
  well_formed.cpp
)
