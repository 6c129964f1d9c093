"""Making a folder that answers raw inputs with `workbench.runtime`, whatever runs its model, and proving it."""
