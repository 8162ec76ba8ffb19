"""From the command line, a recipe or keywords to a Config. Only a task's own file brings in torch."""
