from rollflow.cli import main

main()
