# Gives the shared LIBRARIES in an installed package's FOLDER names of their own. Under the usual
# name, the loader would hand ours to whoever asks for a newer release later.
foreach(name IN LISTS LIBRARIES)
  string(REGEX REPLACE "^lib" "libmoefuse_" private ${name})
  file(RENAME ${FOLDER}/${name} ${FOLDER}/${private})
  execute_process(COMMAND ${PATCHELF} --set-soname ${private} ${private}
    COMMAND_ERROR_IS_FATAL ANY WORKING_DIRECTORY ${FOLDER})
  execute_process(COMMAND ${PATCHELF} --replace-needed ${name} ${private} moefuse moefuse_python.so
    COMMAND_ERROR_IS_FATAL ANY WORKING_DIRECTORY ${FOLDER})
endforeach()
