"""What people look at a program with: bisection, the schedule page, the profiler and the command line."""
