# Writes the C++ blocks of the Markdown file PAGE, in order, to the source file OUTPUT.

file(READ "${PAGE}" rest)
set(source "")
set(line 1)

# Moves `rest` on by so many bytes, which it leaves in `taken`.
macro(take length)
  string(SUBSTRING "${rest}" 0 ${length} taken)
  string(SUBSTRING "${rest}" ${length} -1 rest)
  string(REGEX REPLACE "[^\n]" "" breaks "${taken}")
  string(LENGTH "${breaks}" count)
  math(EXPR line "${line} + ${count}")
endmacro()

string(FIND "${rest}" "```cpp\n" start)
while(NOT start EQUAL -1)
  math(EXPR start "${start} + 7")
  take(${start})
  string(APPEND source "#line ${line} \"${PAGE}\"\n")
  string(FIND "${rest}" "```" end)
  take(${end})
  string(APPEND source "${taken}")
  string(FIND "${rest}" "```cpp\n" start)
endwhile()
file(WRITE "${OUTPUT}" "${source}")
