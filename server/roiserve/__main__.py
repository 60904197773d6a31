from roiserve.cli.main import main

main()
