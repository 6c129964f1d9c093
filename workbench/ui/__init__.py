"""The panel and its worker thread, and opening it in JupyterLab. No measuring is done here."""
