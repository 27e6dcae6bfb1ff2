from exagent.cli import main

main(prog_name="exagent")
