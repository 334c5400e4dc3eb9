target_sources(moefuse PRIVATE
  argument.cpp extras.cpp layout.cpp overlap.cpp spec.cpp tensor.cpp validate_call.cpp
  validate_spec.cpp)
