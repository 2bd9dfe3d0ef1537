"""Results for people: tables and `report.html`. It loads no JAX or Kauldron."""
