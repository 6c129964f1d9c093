"""Write glossary.md from the terms that the panel explains."""

from pathlib import Path

from workbench.report.glossary import TERMS

PAGE = Path(__file__).with_name("glossary.md")
TOP = "# Glossary\n\nThe panel shows these meanings when you hover over an underlined term, or tab to it.\n"


def text() -> str:
    return TOP + "".join(f"\n**{term.name}**: {term.meaning}\n" for term in TERMS)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
