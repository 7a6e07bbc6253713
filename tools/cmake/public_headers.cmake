# Sets `public_headers` to the names of the headers that are installed: the entry points, and all
# that they include. `shardtensor_include` is a folder that has every header under its name.
#
# As a script, with cmake -P, this prints them.

set(public_headers "")
set(pending shardtensor/cuda.h shardtensor/io.h shardtensor/mpi.h shardtensor/shardtensor.h)
while(pending)
  list(POP_FRONT pending header)
  list(APPEND public_headers "${header}")
  file(STRINGS "${shardtensor_include}/${header}" included REGEX "^#include \"")
  list(TRANSFORM included REPLACE "^#include \"([^\"]*)\".*" "\\1")
  list(APPEND pending ${included})
  list(REMOVE_ITEM pending ${public_headers})
endwhile()

if(CMAKE_SCRIPT_MODE_FILE)
  execute_process(COMMAND printf "%s\n" ${public_headers})
endif()
