# One target per folder. Each may use only those added before it.
add_subdirectory(core)
add_subdirectory(kernels)
add_subdirectory(comm)
add_subdirectory(optim)
add_subdirectory(io)
add_subdirectory(model)
add_subdirectory(train)
add_subdirectory(cli)
