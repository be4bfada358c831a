"""The impure driver: request, plan, place, advance and store. It knows no algorithm."""
