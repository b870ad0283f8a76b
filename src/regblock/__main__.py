from regblock.cli.main import main

main(prog_name="regblock")
