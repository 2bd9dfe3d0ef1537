"""What any program needs: files, memory, messages and the process's settings."""
