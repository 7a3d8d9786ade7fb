from cimc.cli import main

main()
