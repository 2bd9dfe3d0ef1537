"""`diffuse report`."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="A run, a sweep, or a folder of them.")
    parser.add_argument(
        "--columns",
        action="append",
        metavar="NAME[=HEADING],…",
        help="The tables' columns in order, such as solver=Solver,nfe=NFE,fid. Later reports keep "
        "them, and an empty list brings the usual ones back.",
    )


def run(args: argparse.Namespace) -> None:
    from diffuse.reports import page, table_files, tables, trials
    from diffuse.utils import files

    folder = files.absolute(args.folder)
    groups = trials.find_groups(folder)
    if args.columns is not None:
        tables.choose_columns(groups, tables.parse_columns(args.columns))
        for group in groups:
            trials.write_columns(group)
    # The page writes a sweep's. Runs of no sweep get them only on request.
    for runs in (group for group in groups if group.columns and not group.commands):
        table_files.write_paper_tables(runs)
    print(files.shortened(page.write(folder)))
