"""What any program needs: errors, checks of arguments, progress, locks, memory, and what the system allows."""
