# What pip installs beside the Python package's own files.
# The launcher supplies PyTorch's libraries, wherever they are by then. The others stay where they were.
set_target_properties(cohort PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
target_link_options(cohort PRIVATE LINKER:--enable-new-dtags)  # or these paths would come first
install(TARGETS cohort DESTINATION cohort/program)

file(CONFIGURE OUTPUT torch_flavour CONTENT "@torch_flavour@")
file(CONFIGURE OUTPUT why_no_cuda CONTENT "@why_no_cuda@")
install(FILES ${PROJECT_BINARY_DIR}/torch_flavour ${PROJECT_BINARY_DIR}/why_no_cuda DESTINATION cohort/program)

install(DIRECTORY configs docs examples include DESTINATION cohort
        PATTERN studies EXCLUDE PATTERN __pycache__ EXCLUDE)
install(FILES scripts/slurm.sbatch DESTINATION cohort/scripts)
