"""The report as one HTML file, with its plots, data and font inside."""
