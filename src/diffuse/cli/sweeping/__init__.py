"""`--sweep`: turns a command and a sweep file into a command for each point."""
