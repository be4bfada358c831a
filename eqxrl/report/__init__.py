"""What people look at: progress, tables and plots."""
