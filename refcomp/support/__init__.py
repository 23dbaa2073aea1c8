"""What any program needs: errors, progress, locks, pages of memory, and what the operating system allows."""
