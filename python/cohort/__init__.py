"""The text side of cohort: data, chat templates and rewards. The C++ side sees token ids only."""
