"""Excel files for the tests to read."""

import io
import zipfile


def workbook(**sheets):
    """The least of an .xlsx file, with each sheet's rows."""
    office, saved = "http://schemas.openxmlformats.org/officeDocument/2006/relationships", io.BytesIO()

    def cell(value):
        return f"<c><v>{value}</v></c>" if isinstance(value, int) else f'<c t="inlineStr"><is><t>{value}</t></is></c>'

    with zipfile.ZipFile(saved, "w") as file:
        listed = "".join(f'<sheet name="{name}" sheetId="{n}" r:id="{name}"/>' for n, name in enumerate(sheets, 1))
        file.writestr("xl/workbook.xml", f'<workbook xmlns:r="{office}"><sheets>{listed}</sheets></workbook>')
        link = f'<Relationship Id="book" Type="{office}/officeDocument" Target="xl/workbook.xml"/>'
        file.writestr("_rels/.rels", f"<Relationships>{link}</Relationships>")
        links = (f'<Relationship Id="{s}" Type="{office}/worksheet" Target="worksheets/{s}.xml"/>' for s in sheets)
        file.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{''.join(links)}</Relationships>")
        for name, rows in sheets.items():
            cells = "".join(f'<row r="{n}">{"".join(map(cell, row))}</row>' for n, row in enumerate(rows, 1))
            file.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")
    return saved.getvalue()
