"""Where the time goes: Equinox against Linen, and eqxrl against other libraries."""
